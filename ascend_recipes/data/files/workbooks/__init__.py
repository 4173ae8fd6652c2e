"""Excel's workbooks, as the tables that a person sees in them.

In reading order:

    sheets            which of a workbook's sheets are read
    excel             the cells of an .xlsx file
    drawings          where its pictures lie
    old_excel         the cells and pictures of an .xls file
    grid              a sheet's rows, with its merged cells in each
    shown             one cell as Excel shows it
    number_formats    which section of a number format shows a value
    format_tokens     the pieces of a format
    digits            a number in one section
    dates             a date in one section
    chinese_numerals  一百〇五 and 壹佰零伍
"""
