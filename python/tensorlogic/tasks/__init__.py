"""Task graphs: readers of graph libraries, workflows and published workloads."""
