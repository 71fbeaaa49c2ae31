"""One function for each kind of event. `table` lists them."""
