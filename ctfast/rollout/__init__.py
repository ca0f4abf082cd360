"""From a question to its answers: origins, chunks, ensembles and cached histories."""
