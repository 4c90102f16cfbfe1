"""One eager pass over the model: its module calls, and a key for each. Runs where torch may be imported."""
