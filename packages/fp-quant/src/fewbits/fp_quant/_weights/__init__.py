"""Which weights of a model get which scheme. It knows no framework, so all can use it."""
