"""Records, the files that hold them, and their statistics in bounded memory."""
