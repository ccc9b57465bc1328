"""Evening out one call's load: the busiest ranks lend copies of their experts, and idle ranks run some of the rows."""
