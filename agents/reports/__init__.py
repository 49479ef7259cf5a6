"""What a run or a member of a sweep achieved, and the statistics, tables and plots that are made of that."""
