"""On the way to the robot: the executor, the server and its client."""
