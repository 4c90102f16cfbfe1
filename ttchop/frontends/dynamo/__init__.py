"""The dynamo front end, which gives the graphs of Tenstorrent's backend on stock torch and torch-xla."""
