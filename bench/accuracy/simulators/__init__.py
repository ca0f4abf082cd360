"""Systems whose true counterfactual outcomes are known."""
