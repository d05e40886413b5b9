from scalarscan.demo import main

main()
