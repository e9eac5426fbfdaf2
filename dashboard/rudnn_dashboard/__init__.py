"""The Streamlit pages behind `rudnn dashboard`. See docs/dashboard.md."""
