"""A study for people and programs to read: JSON, exports, the HTML report and the dashboard."""
