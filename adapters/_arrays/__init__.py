"""Moving values: `Move`, with the dtypes, trees, host memory and streams that it needs."""
