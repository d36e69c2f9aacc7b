"""Results for people: in a terminal, in Markdown, and as a web page."""
