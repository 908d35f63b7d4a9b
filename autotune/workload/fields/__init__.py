"""Which field of a row plays which role: as `--field ROLE=PATH` says, or as its name or shape leaves no doubt."""
