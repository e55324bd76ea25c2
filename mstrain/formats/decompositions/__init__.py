"""How to write an op as plainer ops, for the formats that lack it. `formats.legalize` applies these."""
