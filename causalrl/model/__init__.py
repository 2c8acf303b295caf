"""What a model is: its graph, its table of nodes, and their mechanisms and equations."""
