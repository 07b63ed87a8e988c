"""Learning parameters and priors from data: by maximising the evidence, or by pooling."""
