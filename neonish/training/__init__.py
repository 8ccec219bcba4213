"""Running a model over data: the traced step, its guard, the loop of epochs, and evaluation."""
