"""The kinds of chart. Each turns a scene into a plotly figure."""
