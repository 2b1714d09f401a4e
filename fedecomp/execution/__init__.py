"""Running the mathematics: shapes, compiled code, threads and processes."""
