"""Where a number may be a traced size. Each module finds matches by one kind of evidence."""
