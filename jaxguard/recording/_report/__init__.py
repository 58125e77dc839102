"""What the records of a run say: findings, comparisons and the page."""
