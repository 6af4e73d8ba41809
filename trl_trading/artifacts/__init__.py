"""What is stored on disk: run folders and policy folders."""
