"""Training loops written by hand: `Trainer` takes the steps, and `hybridize` compiles them."""
