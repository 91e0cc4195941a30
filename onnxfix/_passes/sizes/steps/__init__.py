"""Recognise the steps of an unrolled loop, and write them as one Scan."""
