from histvault.cli import main

main(prog_name="histvault")
