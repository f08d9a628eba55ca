"""Never hanging without saying why: deadlines, roll calls and departures."""
