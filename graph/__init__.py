"""Recording a block into fx graphs, and running and editing those graphs."""
