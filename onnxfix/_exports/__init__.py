"""Several exports of one model: what they have in common, and which node is which."""
