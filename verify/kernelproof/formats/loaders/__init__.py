"""One loader for each format reads a problem's files and makes a board of them. None runs the problem's code."""
