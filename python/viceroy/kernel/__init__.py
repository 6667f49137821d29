"""The Jupyter kernel. Jupyter starts it as `python -m viceroy.kernel -f CONNECTION_FILE`."""
