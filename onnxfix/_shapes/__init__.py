"""Work out the size of every axis in a graph. Nothing here changes a model."""
