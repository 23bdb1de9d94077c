"""The `keras-fanl` command. No module imports Keras before the backend is selected."""
