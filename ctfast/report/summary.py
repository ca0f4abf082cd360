"""A model in a few lines, for a notebook and for the head of a report."""

from ctfast.errors import listing
from ctfast.fitted import Fitted
from ctfast.report.markup import Html, tag

_METHODS = {"paper": "the paper's rollout", "g-computation": "G-computation"}


def summary_html(fitted: Fitted) -> Html:
    schema, config, network = fitted.schema, fitted.config, fitted.networks[0]
    networks = (
        f"{len(fitted.ensemble)} of {len(network.backbone) + len(network.classifier):,} parameters"
    )
    facts = {
        "Outcomes": ", ".join(f"{y.name} (encoded as {y.encoding.name})" for y in schema.outcomes),
        "Treatments": listing(schema.roles.treatments, spell=str),
        "Covariates": listing(schema.roles.covariates, 30, str) or "none",
        "Static": listing(schema.roles.static, 30, str) or "none",
        "One step": f"{schema.clock} of {schema.roles.time}",
        "Method": f"Causal Transformer with {_METHODS[fitted.settings['method']]}",
        "Networks": f"{networks}, {config.layers} × {config.hidden} wide"
        + f"; {len(fitted.refits)} refits" * bool(fitted.refits),
        "Training": f"{len(network.log)} epochs; kept the weights of epoch {network.best_epoch}",
    }
    rows = (
        tag("tr", tag("th", name), tag("td", fact, style="text-align:left"))
        for name, fact in facts.items()
    )
    return tag("table", *rows, class_="summary")
