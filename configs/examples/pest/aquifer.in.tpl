ptf ~
RIVERS          ~ west         ~ ~ east         ~
TRANSMISSIVITY  ~ t1           ~ ~ t2           ~ ~ t3           ~ ~ t4           ~ ~ t5           ~
RECHARGE        ~ recharge     ~
WELL            ~ pumping      ~
