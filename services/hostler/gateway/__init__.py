"""Who is calling, and what do they want to see?"""
