"""F, B and W of one module, and their summary."""
