"""What each library does when it is its turn. Each of these is imported in a process of its own."""
