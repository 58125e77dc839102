"""`guard`: its calls, its window, its verdict on a window, and its optimizer."""
