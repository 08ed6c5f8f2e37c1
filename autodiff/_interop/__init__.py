"""The tape beside other libraries: crossings, joining their graphs, and its roles in `wrap`."""
