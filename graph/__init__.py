"""Records a block into fx graphs, and runs and edits those graphs."""
