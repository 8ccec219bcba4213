"""From a traced graph to a plan that replays it: the passes, kernel choice and memory planning."""
