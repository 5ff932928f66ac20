"""Connections to PostgreSQL: the application's, which we borrow, and the services' own."""
