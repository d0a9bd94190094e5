"""Networks that generate states of {0, …, categories − 1}^sites, each with its own noising kernel."""
