"""What formats share to spell an op as plainer ops, which they append to a `Builder`."""
