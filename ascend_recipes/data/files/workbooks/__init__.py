"""Excel's workbooks, as the tables that a person sees in them.

In reading order: `sheets`, `excel`, `drawings`, `floating`, `pictures`, `old_excel`, `grid`, `shown`, `number_formats`,
`format_tokens`, `digits`, `dates`, `chinese_numerals`.
"""
