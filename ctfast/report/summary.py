"""A model in a few lines, for a notebook and for the head of a report."""

from ctfast.artifact.record import Fitted
from ctfast.base.errors import listing
from ctfast.report.markup import Html, tag


def summary_html(fitted: Fitted) -> Html:
    schema = fitted.schema
    config = fitted.config
    network = fitted.networks[0]
    size = len(network.backbone) + len(network.heads)
    facts = {
        "Outcomes": ", ".join(f"{y.name} (encoded as {y.encoding.name})" for y in schema.outcomes),
        "Treatments": listing(schema.roles.treatments, spell=str),
        "Covariates": listing(schema.roles.covariates, 30, str) or "none",
        "Static": listing(schema.roles.static, 30, str) or "none",
        "One step": f"{schema.clock}, in the column {schema.roles.time}",
        "Method": f"Causal Transformer with {fitted.method.title}",
        "Network": f"{size:,} parameters; depth {config.layers}, width {config.hidden}"
        + f"; an ensemble of {len(fitted.ensemble)}" * (len(fitted.ensemble) > 1)
        + f"; {len(fitted.refits)} refits" * bool(fitted.refits),
        "Training": f"{len(network.log)} epochs; kept the weights of epoch {network.best_epoch}",
    }
    rows = (
        tag("tr", tag("th", name), tag("td", fact, style="text-align:left"))
        for name, fact in facts.items()
    )
    return tag("table", *rows, class_="summary")
