"""The built-in docid strategies. They import NumPy and scikit-learn late, so that listing them is quick."""
