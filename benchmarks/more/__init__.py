"""The speed targets that `make bench` leaves out, as they take about half an hour."""
