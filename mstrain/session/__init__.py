"""Sessions, the train loop and its hooks."""
