"""One interface to a step's arithmetic, and its two implementations: native and portable."""
