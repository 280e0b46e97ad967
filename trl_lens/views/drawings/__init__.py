"""The kinds of chart. Each turns a `DrawContext` into a plotly figure."""
