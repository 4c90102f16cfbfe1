"""Tests on the cards of a Ray cluster: pool -> relay (the one process here that loads Ray) -> card."""
